// The search for the fastest configuration of one pass, for any back end.
#pragma once

#include <span>

#include "tuning/entry.h"

namespace tilewise::tuning {

// Runs of the pass. The core owns no memory and never waits for a device, so a front end supplies these.
class Trials {
 public:
  virtual ~Trials() = default;

  // Called from several threads at once. It throws if the configuration cannot run.
  virtual void compile(const Config& config) = 0;

  // Whether its results are those of the built-in configuration, but for rounding.
  virtual bool agrees(const Config& config) = 0;

  // The mean of this many runs, back to back.
  virtual double seconds(const Config& config, int runs) = 0;

  virtual void report(int steps_done, int steps) = 0;
};

struct Rejection {
  Config config;
  std::string reason;
};

struct Outcome {
  Entry entry;
  std::vector<Rejection> rejections;
};

// Stores the fastest of the candidates if it clearly beats the built-in configuration, and else that. The earlier
// candidates are tried first, and a slow pass may leave no time for the later ones.
Outcome tune(const Key& key, std::span<const Config> candidates, Trials& trials);

}  // namespace tilewise::tuning
