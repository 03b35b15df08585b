find_package(GTest REQUIRED)
add_compile_options(-O1)
include_directories(.)
set(CHUNKTIDE_TESTS_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}" CACHE STRING "Where the tests find their files at run time")

# One ctest entry for each program: loading LibTorch once per test would take longer than the tests.
function(chunktide_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES;HEADERS")
  add_executable(${name} ${arg_SOURCES})
  target_compile_definitions(${name} PRIVATE CHUNKTIDE_TESTS_DIRECTORY="${CHUNKTIDE_TESTS_DIRECTORY}")
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES} chunktide_core GTest::gmock GTest::gtest_main)
  # No other build directory shares these objects, so this applies with a compiler cache too.
  target_precompile_headers(${name} PRIVATE ../cmake/precompiled/core.h <gmock/gmock.h> ${arg_HEADERS})
  add_test(NAME ${name} COMMAND ${name} --gtest_brief=1)
  set_tests_properties(${name} PROPERTIES TIMEOUT 900)
endfunction()

set(core_patterns backend base checkpoint chunk config distributed kernel optim plan report runtime simulation trace transfer)
list(TRANSFORM core_patterns APPEND /*_test.cc)
file(GLOB core_sources CONFIGURE_DEPENDS ${core_patterns})
chunktide_test(
  core_tests
  SOURCES ${core_sources} support/fake_trainer.cc support/fault_injecting_backend.cc support/lazy_stream_backend.cc support/thread_ranks.cc
  LIBRARIES chunktide_data)
if(TARGET chunktide_cuda)
  target_link_libraries(core_tests PRIVATE chunktide_cuda)
  target_compile_definitions(core_tests PRIVATE CHUNKTIDE_HAS_CUDA)
  add_subdirectory(null_gpu)
endif()

# Each takes any bytes. Without libFuzzer they are only compiled.
foreach(target config manifest npy safetensors trace)
  add_library(${target}_fuzz_target OBJECT fuzz/${target}_fuzz.cc)
  target_link_libraries(${target}_fuzz_target PUBLIC chunktide_data)
  if(CHUNKTIDE_SANITIZE MATCHES "fuzzer")
    add_executable(${target}_fuzz)
    target_link_libraries(${target}_fuzz PRIVATE ${target}_fuzz_target -fsanitize=fuzzer)
  endif()
endforeach()

if(CHUNKTIDE_TORCH)
  file(GLOB engine_sources CONFIGURE_DEPENDS tools/*_test.cc engine/*_test.cc)
  chunktide_test(
    engine_tests
    SOURCES ${engine_sources} support/fault_injecting_backend.cc support/parity.cc support/allocation_tracker.cc
    LIBRARIES chunktide_data chunktide_models
    HEADERS <torch/torch.h>)
  target_link_options(engine_tests PRIVATE "LINKER:--wrap=mmap,--wrap=munmap")
endif()
