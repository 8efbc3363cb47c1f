// What the in-place functions share.
#pragma once

#include "operator.h"

namespace torchmask {

// Checks that `target` may be changed, and says whether a kernel that reads `others` can write
// straight to it. To that end, it replaces one that overlaps the target, or is conjugated or
// negated, by a copy. If the answer is no, as under a tracer, the caller copies an out-of-place
// result to the target.
bool prepare_to_write(const char* op, const Tensor& target, std::initializer_list<Tensor*> others);

// Call before a kernel writes to `target`, so that autograd refuses its old value.
void mark_changed(const Tensor& target);

template <auto Function>
struct Discarding;

template <class... Args, Tensor (*Function)(Args...)>
struct Discarding<Function> {
  static void call(Args... args) { Function(std::forward<Args>(args)...); }
};

// Defines the function `name`, which takes an input and then `parameters`, and its in-place form.
// That returns nothing, since torch.compile cannot follow an operator that returns its input.
template <auto OutOfPlace, auto InPlace>
void define_writers(torch::Library& library, const std::string& name,
                    const std::string& parameters) {
  define_function(library, (name + "(Tensor input, " + parameters + ") -> Tensor").c_str(),
                  OutOfPlace);
  define_function(library, (name + "_(Tensor(a!) input, " + parameters + ") -> ()").c_str(),
                  Discarding<InPlace>::call);
}

}  // namespace torchmask
