// Each pass takes its workspace in one place, which `reserve` and `run` share.
#pragma once

#include "backend.h"
#include "cpu/kernels.h"

namespace tilewise::cpu {

void reserve_forward(const Call& call, const mask::Plan& plan, int threads, Arena& workspace);
void run_forward(const Call& call, const mask::Plan& plan, const Kernels& kernels, int threads, Arena& arena);

void reserve_backward(const Call& call, const mask::Plan& plan, int threads, Arena& workspace);
void run_backward(const Call& call, const mask::Plan& plan, const Kernels& kernels, int threads, Arena& arena);

}  // namespace tilewise::cpu
