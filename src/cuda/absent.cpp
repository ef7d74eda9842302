// Takes the place of this whole folder in a build with TILEWISE_CUDA=OFF.
#include "backend.h"

namespace tilewise::cuda {

constexpr const char* kAbsence = "this build of tilewise leaves CUDA out; build it with TILEWISE_CUDA=ON";

std::optional<std::string> absence() { return kAbsence; }

const Backend& backend() { throw UnsupportedError(kAbsence); }

std::unique_ptr<Backend> rehearsing_backend(std::optional<int> /*capability*/) { throw UnsupportedError(kAbsence); }

void compile_helpers(int /*capability*/) { throw UnsupportedError(kAbsence); }

}  // namespace tilewise::cuda
