if(NOT CHUNKTIDE_TORCH)
  return()
endif()
find_package(benchmark REQUIRED)
find_package(CLI11 REQUIRED)

add_executable(update_bench update_bench.cc)
target_link_libraries(update_bench PRIVATE chunktide_core LibTorch::CPU benchmark::benchmark_main)

add_executable(engine_bench engine_bench.cc)
target_link_libraries(engine_bench PRIVATE chunktide_engine benchmark::benchmark_main)

add_executable(step_bench step_bench.cc)
target_link_libraries(step_bench PRIVATE chunktide_models CLI11::CLI11)

add_executable(simulated_bench simulated_bench.cc)
target_link_libraries(simulated_bench PRIVATE chunktide_dry_run)

add_executable(checkpoint_bench checkpoint_bench.cc)
target_link_libraries(checkpoint_bench PRIVATE chunktide_engine CLI11::CLI11)

# These two share the tests' synthetic models.
add_executable(parts_bench parts_bench.cc)
target_include_directories(parts_bench PRIVATE ../tests)
target_link_libraries(parts_bench PRIVATE chunktide_core benchmark::benchmark_main)

add_executable(policy_bench policy_bench.cc)
target_include_directories(policy_bench PRIVATE ../tests)
target_link_libraries(policy_bench PRIVATE chunktide_models benchmark::benchmark)
