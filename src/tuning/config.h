#pragma once

namespace tilewise::tuning {

// How one pass runs. Each back end reads the fields that mean something to it, and 0 leaves its built-in choice.
struct Config {
  int tile_queries = 0, tile_keys = 0;
  int warps = 0;
  int stages = 0;  // slots for the tiles that a strip streams
  int blocks = 0;  // on one multiprocessor at a time
  int splits = 0;  // the most parts of a strip

  bool operator==(const Config&) const = default;
};

}  // namespace tilewise::tuning
