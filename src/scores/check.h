// Checks the score terms, and their gradients, against the call that uses them.
#pragma once

#include "tilewise/attention.h"

namespace tilewise::scores {

// The rest of the problem must have been checked.
void check_terms(const Problem& problem);

void check_term_gradients(const ScoreTerms& terms, const Gradients& gradients);

}  // namespace tilewise::scores
