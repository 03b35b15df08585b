# Precompiles a header of precompiled/. A compiler cache saves more, by sharing objects between
# build directories, which precompiled headers would prevent.
function(chunktide_precompile target header)
  if(NOT CMAKE_CXX_COMPILER_LAUNCHER)
    target_precompile_headers(${target} PRIVATE "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/precompiled/${header}")
  endif()
endfunction()
