#include "tuning/tuner.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <thread>

#include "tuning/store.h"

namespace tilewise::tuning {
namespace {

// In seconds of running. The heats and the final each get half of the budget.
constexpr double kBudget = 8;
constexpr double kTurn = 0.02;  // long enough for the clocks to settle under a configuration's own load
constexpr int kMostRuns = 64;   // of a turn, which the host must queue ahead of the device

constexpr std::size_t kMostFinalists = 3;
constexpr int kFewestRounds = 3, kMostRounds = 9;
constexpr double kLeastGain = 1.02;  // less is noise, or would not hold for the key's other problems

struct Contestant {
  Config config;
  double heat;
  std::vector<double> rounds;
};

double median_of(std::vector<double> times) {
  std::ranges::sort(times);
  return (times[(times.size() - 1) / 2] + times[times.size() / 2]) / 2;
}

// What each configuration threw, if anything.
std::vector<std::exception_ptr> compile_all(std::span<const Config> configs, Trials& trials) {
  std::vector<std::exception_ptr> failures(configs.size());
  std::atomic<std::size_t> next = 0;
  const auto work = [&] {
    for (std::size_t index = next++; index < configs.size(); index = next++) {
      try {
        trials.compile(configs[index]);
      } catch (const std::exception&) {
        failures[index] = std::current_exception();
      }
    }
  };
  std::vector<std::thread> threads(clamp<std::size_t>(std::thread::hardware_concurrency(), 1, configs.size()));
  for (std::thread& thread : threads) thread = std::thread(work);
  for (std::thread& thread : threads) thread.join();
  return failures;
}

std::string message_of(const std::exception_ptr& failure) try {
  std::rethrow_exception(failure);
} catch (const std::exception& error) {
  return error.what();
}

class Contest {
 public:
  Contest(Trials& trials, std::span<const Config> candidates) : trials_(trials), configs_{Config{}} {
    configs_.insert(configs_.end(), candidates.begin(), candidates.end());
  }

  Outcome run(const Key& key) {
    trials_.report(0, steps());
    const std::vector<std::exception_ptr> failures = compile_all(configs_, trials_);
    if (failures.front()) std::rethrow_exception(failures.front());
    run_heats(failures);
    const int timed = static_cast<int>(contestants_.size()) - 1;
    run_final();
    trials_.report(steps(), steps());
    const Contestant& best = winner();
    return {{key, best.config, median_of(best.rounds), median_of(built_in().rounds), timed}, rejections_};
  }

 private:
  int steps() const { return static_cast<int>(configs_.size()) + kMostRounds; }
  const Contestant& built_in() const { return contestants_.front(); }

  void run_heats(const std::vector<std::exception_ptr>& failures) {
    // The first run loads the kernels, and wakes the device.
    double spent = trials_.seconds({}, 1);
    const double once = spent > kBudget / 8 ? spent : trials_.seconds({}, 1);
    runs_ = static_cast<int>(clamp(std::ceil(kTurn / max(once, 1e-9)), 1.0, double{kMostRuns}));
    contestants_.push_back({Config{}, runs_ == 1 ? once : trials_.seconds({}, runs_), {}});

    for (std::size_t index = 1; index < configs_.size(); ++index) {
      trials_.report(static_cast<int>(index), steps());
      const Config& config = configs_[index];
      if (failures[index]) {
        rejections_.push_back({config, message_of(failures[index])});
      } else if (spent > kBudget / 2) {
        rejections_.push_back({config, "there was no time left to try it"});
      } else if (!trials_.agrees(config)) {
        spent += once;
        rejections_.push_back({config, "its results differ from those of the built-in configuration"});
      } else {
        contestants_.push_back({config, trials_.seconds(config, runs_), {}});
        spent += contestants_.back().heat * (runs_ + 1);
      }
    }
  }

  // They take turns and rotate, so that all meet the same clocks and the same heat.
  void run_final() {
    std::ranges::sort(contestants_.begin() + 1, contestants_.end(), {}, &Contestant::heat);
    const double turn = built_in().heat * runs_;
    const auto affordable = static_cast<int>(min(kBudget / 2 / max(turn, 1e-9), 1e3));
    const std::size_t finalists = clamp<std::size_t>(max(affordable / kFewestRounds - 1, 0), 1, kMostFinalists);
    // A device that warms up makes the later heats slower, so a close one still counts.
    const auto is_close = [&](const Contestant& each) { return each.heat < built_in().heat * 1.05; };
    std::size_t count = 1;
    while (count < min(contestants_.size(), 1 + finalists) && is_close(contestants_[count])) ++count;
    contestants_.resize(count);
    if (count == 1) return contestants_.front().rounds.push_back(built_in().heat);

    const int rounds = clamp(affordable / static_cast<int>(count), kFewestRounds, kMostRounds);
    for (int round = 0; round < rounds; ++round) {
      trials_.report(static_cast<int>(configs_.size()) + round, steps());
      for (std::size_t place = 0; place < count; ++place) {
        Contestant& each = contestants_[(place + round) % count];
        each.rounds.push_back(trials_.seconds(each.config, runs_));
      }
    }
  }

  bool beats_built_in(const Contestant& other) const {
    std::size_t lost = 0;
    for (std::size_t round = 0; round < other.rounds.size(); ++round) {
      lost += other.rounds[round] >= built_in().rounds[round] ? 1 : 0;
    }
    return lost <= other.rounds.size() / 8 && median_of(other.rounds) * kLeastGain < median_of(built_in().rounds);
  }

  const Contestant& winner() const {
    const Contestant* best = &built_in();
    for (const Contestant& each : contestants_) {
      if (beats_built_in(each) && median_of(each.rounds) < median_of(best->rounds)) best = &each;
    }
    return *best;
  }

  Trials& trials_;
  std::vector<Config> configs_;  // the built-in one comes first, here and among the contestants
  std::vector<Contestant> contestants_;
  std::vector<Rejection> rejections_;
  int runs_ = 1;
};

}  // namespace

Outcome tune(const Key& key, std::span<const Config> candidates, Trials& trials) {
  Outcome outcome = Contest(trials, candidates).run(key);
  store(outcome.entry);
  return outcome;
}

}  // namespace tilewise::tuning
