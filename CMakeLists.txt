cmake_minimum_required(VERSION 3.18)
project(rondel LANGUAGES CXX)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

# NOMINSIZE leaves a release build at -O3, which vectorises the kernels.
nanobind_add_module(_core NOMINSIZE
  csrc/bindings.cpp csrc/collectives.cpp csrc/int8.cpp csrc/kernels.cpp csrc/log.cpp csrc/segment.cpp)
target_compile_features(_core PRIVATE cxx_std_17)
# No fused multiply-add: every vector width must round alike.
target_compile_options(_core PRIVATE -Wall -Wextra -ffp-contract=off -fno-trapping-math)
install(TARGETS _core LIBRARY DESTINATION rondel)

nanobind_add_module(_layers NOMINSIZE csrc/layers.cpp csrc/layers_bindings.cpp)
target_compile_features(_layers PRIVATE cxx_std_17)
target_compile_options(_layers PRIVATE -Wall -Wextra -ffp-contract=fast)
install(TARGETS _layers LIBRARY DESTINATION rondel/cpu)
