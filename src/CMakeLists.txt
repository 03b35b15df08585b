# Everything that needs no LibTorch. Each directory depends only on those listed before it.
set(core_patterns base kernel backend transfer chunk optim config trace plan runtime distributed checkpoint report simulation)
list(TRANSFORM core_patterns APPEND /*.cc)
file(GLOB core_sources CONFIGURE_DEPENDS ${core_patterns})
add_library(chunktide_core STATIC ${core_sources})
target_include_directories(chunktide_core PUBLIC . "${PROJECT_SOURCE_DIR}/include")
target_link_libraries(
  chunktide_core
  PUBLIC absl::btree
         absl::cleanup
         absl::cord
         absl::flat_hash_map
         absl::flat_hash_set
         absl::function_ref
         absl::inlined_vector
         absl::span
         absl::status
         absl::statusor
         absl::str_format
         absl::strings
         hwy::hwy
         PkgConfig::isal
         PkgConfig::jsoncpp
         Threads::Threads)
target_include_directories(chunktide_core SYSTEM PRIVATE "${PROTOZERO_INCLUDE_DIR}")
chunktide_precompile(chunktide_core core.h)

if(CHUNKTIDE_TORCH)
  file(GLOB engine_sources CONFIGURE_DEPENDS engine/*.cc)
  add_library(chunktide_engine STATIC ${engine_sources})
  target_link_libraries(chunktide_engine PUBLIC chunktide_core LibTorch::CPU PRIVATE -fopenmp)
  # LibTorch has Gloo built in, but its header names Gloo's classes, and the wheel lacks their headers.
  find_path(GLOO_INCLUDE_DIR gloo/context.h HINTS "${LibTorch_INCLUDE_DIR}" REQUIRED)
  target_include_directories(chunktide_engine SYSTEM PRIVATE "${GLOO_INCLUDE_DIR}")
  # at::parallel_for is inline OpenMP.
  set_source_files_properties(engine/host_device_context.cc PROPERTIES COMPILE_OPTIONS -fopenmp SKIP_PRECOMPILE_HEADERS ON)
  chunktide_precompile(chunktide_engine torch.h)

  # What users link. It is shared, so that they need none of our dependencies but LibTorch.
  add_library(chunktide SHARED version.cc)
  add_library(chunktide::chunktide ALIAS chunktide)
  set_target_properties(chunktide PROPERTIES VERSION ${PROJECT_VERSION}
                                             SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
  target_include_directories(chunktide PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>")
  target_compile_features(chunktide PUBLIC cxx_std_20)
  target_link_libraries(chunktide PUBLIC LibTorch::CPU PRIVATE chunktide_engine)
  set_property(TARGET chunktide PROPERTY LINK_LIBRARY_OVERRIDE "WHOLE_ARCHIVE,chunktide_engine,chunktide_core")
  target_compile_definitions(chunktide PRIVATE CHUNKTIDE_VERSION="${PROJECT_VERSION}")
endif()
