#include "simd.h"

#include <atomic>
#include <stdexcept>

#include "generic.h"

namespace torchmask::cpu {
namespace {

// Slowest first.
const std::vector<Simd>& tables() {
  static const std::vector<Simd> supported = [] {
    std::vector<Simd> found{portable_simd()};
#ifdef __x86_64__
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("bmi2")) return found;
    found.push_back(avx2_simd());
    // Every processor with VBMI2 also has the F, BW, DQ and VL subsets.
    if (__builtin_cpu_supports("avx512vbmi2")) found.push_back(avx512_simd());
#endif
    return found;
  }();
  return supported;
}

std::atomic<const Simd*> current{&tables().back()};

template <auto Function>
struct AsWritten {
  static constexpr auto call = Function;
};

}  // namespace

Simd portable_simd() { return generic::table<AsWritten>("portable"); }

const Simd& simd() { return *current.load(std::memory_order_relaxed); }

std::vector<std::string> supported_simd() {
  std::vector<std::string> names;
  for (const Simd& table : tables()) names.emplace_back(table.name);
  return names;
}

void use_simd(const std::string& name) {
  for (const Simd& table : tables()) {
    if (table.name == name) return current.store(&table);
  }
  throw std::invalid_argument("torchmask: this processor has no instruction set named " + name);
}

}  // namespace torchmask::cpu
