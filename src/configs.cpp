#include "configs.h"

#include "tuning/store.h"

namespace tilewise {

tuning::Key tuning_key(const Problem& problem, Pass pass) {
  return tuning::Key::of(problem, pass, backend_of(problem.device()).kernels(problem, pass));
}

std::optional<tuning::Config> tuned_config(const Problem& problem, Pass pass) {
  if (problem.deterministic()) return std::nullopt;
  const std::optional<tuning::Config> found = tuning::find(tuning_key(problem, pass));
  if (!found || *found == tuning::Config{}) return found;
  return backend_of(problem.device()).admits(problem, pass, *found) ? found : std::nullopt;
}

}  // namespace tilewise
