#!/bin/sh
# Builds stress.cpp under ThreadSanitizer, and under AddressSanitizer, and runs both. CXX picks the compiler.
set -eu
cd "$(dirname "$0")"
build=$(mktemp -d)
trap 'rm -rf "$build"' EXIT

check() {
  # ThreadSanitizer ignores fences, and says so. Ours only keep a sleeper from missing its call.
  ${CXX:-c++} -std=c++17 -O1 -g1 -pthread -ffp-contract=off -w -fsanitize="$1" -o "$build/$1" \
    -Wl,--wrap=mmap,--wrap=munmap stress.cpp collectives.cpp kernels.cpp log.cpp segment.cpp
  # Older sanitizers cannot start where the kernel scatters addresses widely.
  fixed="setarch $(uname -m) -R"
  $fixed true 2>/dev/null || fixed=
  TSAN_OPTIONS=halt_on_error=1 $fixed "$build/$1"
  echo "clean under -fsanitize=$1"
}

check thread &
thread=$!
check address &
address=$!
status=0
wait $thread || status=1
wait $address || status=1
exit $status
