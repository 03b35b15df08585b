cmake_minimum_required(VERSION 4.4)
project(chunktide VERSION 0.3.0 LANGUAGES CXX)

if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 16)
  message(FATAL_ERROR "chunktide requires GCC 16 or newer, but ${CMAKE_CXX_COMPILER} is version "
                      "${CMAKE_CXX_COMPILER_VERSION}. Set CXX to a newer g++, and use a new build directory.")
endif()

option(CHUNKTIDE_TORCH "Build the engine, not only the LibTorch-free core" ON)
option(CHUNKTIDE_CUDA "Build the CUDA backend if nvcc and LibTorch's CUDA libraries are there" ON)
option(CHUNKTIDE_COMMAND "Build the chunktide command" ${PROJECT_IS_TOP_LEVEL})
option(CHUNKTIDE_PYTHON "Build the Python extension" OFF)
option(CHUNKTIDE_TESTS "Build the tests and benchmarks" ${PROJECT_IS_TOP_LEVEL})
set(CHUNKTIDE_SANITIZE "" CACHE STRING "Sanitizers for the core, as -fsanitize takes them")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 23)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
list(APPEND CMAKE_MODULE_PATH "${PROJECT_SOURCE_DIR}/cmake")

# Contraction would round differently from one processor to the next.
add_compile_options(
  "$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off;-Wall;-Wextra;-Wno-missing-field-initializers>")
# GCC raises this one falsely on std::optional, and differently at each optimisation level.
add_compile_options("$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-maybe-uninitialized>")
# Debian's Abseil includes <ciso646>, for which libstdc++ has a #warning.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wno-cpp>")
if(CHUNKTIDE_TESTS)
  set(CMAKE_COMPILE_WARNING_AS_ERROR ON)
endif()
if(CHUNKTIDE_SANITIZE)
  add_compile_options(-fsanitize=${CHUNKTIDE_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${CHUNKTIDE_SANITIZE})
endif()

find_package(Threads REQUIRED)
find_package(absl REQUIRED)
find_package(hwy REQUIRED)
find_package(PkgConfig REQUIRED)
# Debian's jsoncppConfig.cmake sets a policy version that CMake 4 rejects.
pkg_check_modules(jsoncpp REQUIRED IMPORTED_TARGET jsoncpp)
pkg_check_modules(isal REQUIRED IMPORTED_TARGET libisal)
find_path(PROTOZERO_INCLUDE_DIR protozero/pbf_writer.hpp REQUIRED)

if(SKBUILD)
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import torch; print(torch.__path__[0], end='')"
    OUTPUT_VARIABLE torch_directory COMMAND_ERROR_IS_FATAL ANY)
  # A build directory may be used again with another environment.
  set(LibTorch_INCLUDE_DIR "${torch_directory}/include" CACHE PATH "" FORCE)
endif()

if(CHUNKTIDE_TORCH)
  find_package(LibTorch 2.11 REQUIRED)
  if(CHUNKTIDE_CUDA AND TARGET LibTorch::CUDA)
    include(CheckNvcc)
  endif()
endif()

include(Precompile)
add_subdirectory(src)
if(CHUNKTIDE_COMMAND OR CHUNKTIDE_TESTS)
  add_subdirectory(tools/data)
endif()
if(CHUNKTIDE_TORCH)
  if(CHUNKTIDE_CUDA AND CMAKE_CUDA_COMPILER AND TARGET LibTorch::CUDA)
    # Code for each recent generation, and PTX for later ones.
    set(CMAKE_CUDA_ARCHITECTURES "75-real;80-real;90" CACHE STRING "")
    enable_language(CUDA)
    add_subdirectory(cuda)
  else()
    message(STATUS "chunktide: building without CUDA")
    target_sources(chunktide_engine PRIVATE cuda/engine/no_cuda.cc)
  endif()
  if(CHUNKTIDE_COMMAND OR CHUNKTIDE_TESTS)
    add_subdirectory(tools)
  endif()
  if(CHUNKTIDE_PYTHON)
    add_subdirectory(src/python)
  endif()
  include(cmake/Install.cmake)
endif()

if(CHUNKTIDE_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(bench)
endif()
