// Checks of a user's arguments. They raise what torch's checks raise, marked as a Refusal, so that
// a route can tell them from a failure such as an internal assertion or a lack of memory.
#pragma once

#include <c10/util/Exception.h>

namespace torchmask {

struct Refusal {};

template <class Error>
[[noreturn]] C10_NOINLINE void refuse(c10::SourceLocation where, std::string message) {
  struct Refused : Error, Refusal {
    using Error::Error;
  };
  throw Refused(where, std::move(message));
}

}  // namespace torchmask

#define TM_CHECK_WITH(Error, condition, ...)                                             \
  do {                                                                                   \
    if (C10_UNLIKELY(!(condition)))                                                      \
      ::torchmask::refuse<Error>({__func__, __FILE__, __LINE__}, c10::str(__VA_ARGS__)); \
  } while (false)

#define TM_CHECK(...) TM_CHECK_WITH(c10::Error, __VA_ARGS__)
#define TM_CHECK_INDEX(...) TM_CHECK_WITH(c10::IndexError, __VA_ARGS__)
#define TM_CHECK_VALUE(...) TM_CHECK_WITH(c10::ValueError, __VA_ARGS__)
#define TM_SYM_CHECK(condition, ...) \
  TM_CHECK((condition).expect_true(__FILE__, __LINE__), __VA_ARGS__)
