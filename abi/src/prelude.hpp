#include <cstddef>
#include <cstdint>
#include <type_traits>

// `agrees<C, Ours>` holds if a C type passes between functions as Rust's type does.
template <std::size_t Size> struct integer;
template <class Pointee> struct pointer;
struct anything;

template <class C, class Ours> constexpr bool agrees = std::is_same_v<C, Ours>;

template <class C, std::size_t Size>
constexpr bool agrees<C, integer<Size> *> =
    (std::is_integral_v<C> || std::is_enum_v<C>) && sizeof(std::conditional_t<std::is_void_v<C>, char, C>) == Size;

template <class C, class Pointee>
constexpr bool agrees<C *, pointer<Pointee> *> =
    std::is_same_v<Pointee, anything> || std::is_void_v<C> || std::is_same_v<std::remove_cv_t<C>, Pointee>;

template <class CResult, class... C, class Result, class... Ours>
constexpr bool agrees<CResult (*)(C...), Result (*)(Ours...)> = [] {
  if constexpr (sizeof...(C) == sizeof...(Ours))
    return agrees<CResult, Result> && (agrees<C, Ours> && ...);
  else
    return false;
}();
