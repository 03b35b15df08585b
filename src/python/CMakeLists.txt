find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)

# pybind11 is the copy in PyTorch's headers, since the two modules share its types.
file(GLOB binding_sources CONFIGURE_DEPENDS *.cc)
Python_add_library(chunktide_python MODULE WITH_SOABI ${binding_sources})
set_target_properties(chunktide_python PROPERTIES OUTPUT_NAME _native CXX_VISIBILITY_PRESET hidden)
target_link_libraries(chunktide_python PRIVATE chunktide_engine "${LibTorch_LIBRARY_DIR}/libtorch_python.so")

# The extension has its own libstdc++, because Python may already have loaded an older one. Only
# eh_globals.o is left to that one: it has the per-thread state of exception handling, which must be
# shared because exceptions pass between LibTorch and the extension in both directions.
set(archive "${CMAKE_CURRENT_BINARY_DIR}/libstdc++-embedded.a")
execute_process(COMMAND "${CMAKE_CXX_COMPILER}" -print-file-name=libstdc++.a OUTPUT_VARIABLE original_archive
                OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
file(COPY_FILE "${original_archive}" "${archive}")
execute_process(COMMAND "${CMAKE_AR}" d "${archive}" eh_globals.o COMMAND_ERROR_IS_FATAL ANY)
set(CMAKE_CXX_STANDARD_LIBRARIES "${archive}")
target_link_options(chunktide_python PRIVATE "LINKER:--exclude-libs,ALL")

# The type stub, for the wheel and tools/lint. The signatures name types that `import torch` registers.
add_custom_command(OUTPUT _native.pyi DEPENDS chunktide_python VERBATIM
                   COMMAND "${Python_EXECUTABLE}" -c "import torch, pybind11_stubgen; pybind11_stubgen.main()"
                           _native --location $<TARGET_FILE:chunktide_python> --output-dir . --exit-code)
add_custom_target(chunktide_python_stub DEPENDS _native.pyi)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/_native.pyi" DESTINATION chunktide COMPONENT python EXCLUDE_FROM_ALL)
