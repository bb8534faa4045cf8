#!/bin/sh
# Runs the native code under sanitizers: the core with stress.cpp and compression_test.cpp, and the CPU layers with
# layers_test.cpp. CXX picks the compiler.
set -eu
cd "$(dirname "$0")"
build=$(mktemp -d)
trap 'rm -rf "$build"' EXIT

# check NAME SANITIZERS COMPILER_ARGUMENTS...
check() {
  name=$1 sanitizers=$2
  shift 2
  # -w: ThreadSanitizer ignores fences, and warns of it. Ours only prevent a lost wake-up.
  ${CXX:-c++} -std=c++17 -g1 -w -fsanitize="$sanitizers" -fno-sanitize-recover=all -o "$build/$name$sanitizers" "$@"
  # Older sanitizers cannot start under high-entropy address space randomisation.
  fixed="setarch $(uname -m) -R"
  $fixed true 2>/dev/null || fixed=
  TSAN_OPTIONS=halt_on_error=1 $fixed "$build/$name$sanitizers"
  echo "$name: clean under -fsanitize=$sanitizers"
}

jobs=
for sanitizer in thread address; do
  check core $sanitizer -O1 -pthread -ffp-contract=off -Wl,--wrap=mmap,--wrap=munmap \
    stress.cpp collectives.cpp kernels.cpp log.cpp segment.cpp &
  jobs="$jobs $!"
done
check compression address,undefined,float-cast-overflow -O0 -ffp-contract=off compression_test.cpp int8.cpp kernels.cpp &
jobs="$jobs $!"
check layers address,undefined -O0 layers_test.cpp layers.cpp &
status=0
for job in $jobs $!; do wait "$job" || status=1; done
exit $status
