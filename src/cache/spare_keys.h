// A backward pass over a cache. Back ends see every key axis cut to Shape::keys, and write dk and dv only inside each
// length. This class gives them that view of a call, and sees to the rest of its gradients.
#pragma once

#include "backend.h"

namespace tilewise::cache {

class SpareKeys {
 public:
  // The gradient of a term must be contiguous, so one that is cut gets a stand-in from the workspace.
  SpareKeys(const Call& whole, Arena& workspace);

  Call cut() const { return {problem_, whole_.outputs, &gradients_, whole_.config}; }

  // After the back end has run `cut`.
  void complete(const Resources& resources) const;

 private:
  Call whole_;
  Problem problem_;
  Gradients gradients_;
};

}  // namespace tilewise::cache
