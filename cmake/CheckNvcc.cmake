# Sets CMAKE_CUDA_COMPILER if nvcc is installed. An nvcc that cannot compile is an error, because the
# build would otherwise train on the CPU of a machine that has a GPU.

find_program(CHUNKTIDE_NVCC NAMES ${CMAKE_CUDA_COMPILER} $ENV{CUDACXX} nvcc
             PATHS ENV CUDA_PATH ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES bin NO_CACHE)
if(NOT CHUNKTIDE_NVCC)
  return()
endif()

if(DEFINED ENV{CUDAHOSTCXX})
  set(CMAKE_CUDA_HOST_COMPILER "$ENV{CUDAHOSTCXX}")
endif()
list(TRANSFORM CMAKE_CUDA_HOST_COMPILER PREPEND "-ccbin=" OUTPUT_VARIABLE host_compiler_flag)
separate_arguments(user_flags UNIX_COMMAND "$ENV{CUDAFLAGS} ${CMAKE_CUDA_FLAGS}")
execute_process(
  COMMAND "${CHUNKTIDE_NVCC}" ${host_compiler_flag} ${user_flags} -std=c++20 -x cu -c /dev/null -o nvcc_check.o
  WORKING_DIRECTORY "${PROJECT_BINARY_DIR}"
  RESULT_VARIABLE nvcc_status
  ERROR_VARIABLE nvcc_output)
if(NOT nvcc_status EQUAL 0)
  message(
    FATAL_ERROR
      "${CHUNKTIDE_NVCC} cannot compile a CUDA file:\n${nvcc_output}\n"
      "nvcc accepts GCC 16 from CUDA 13.4 on. Do one of these, and configure again:\n"
      "  - Set CUDACXX to the nvcc of CUDA 13.4 or newer.\n"
      "  - Set CUDAHOSTCXX to an older g++ that this nvcc accepts. It compiles only the kernels.\n"
      "  - Pass -DCHUNKTIDE_CUDA=OFF (in CMAKE_ARGS for pip and tools/run) to train on the CPU alone.\n")
endif()
set(CMAKE_CUDA_COMPILER "${CHUNKTIDE_NVCC}")
