find_package(CLI11 REQUIRED)

file(GLOB model_sources CONFIGURE_DEPENDS models/*.cc)
add_library(chunktide_models STATIC ${model_sources})
target_include_directories(chunktide_models PUBLIC .)
target_link_libraries(chunktide_models PUBLIC chunktide_engine)

file(GLOB dry_run_sources CONFIGURE_DEPENDS dry_run/*.cc)
add_library(chunktide_dry_run STATIC ${dry_run_sources})
target_link_libraries(chunktide_dry_run PUBLIC chunktide_data chunktide_models)

file(GLOB command_sources CONFIGURE_DEPENDS command/*.cc)
add_executable(chunktide_command ${command_sources})
set_target_properties(chunktide_command PROPERTIES OUTPUT_NAME chunktide)
target_compile_definitions(chunktide_command PRIVATE CHUNKTIDE_VERSION="${PROJECT_VERSION}")
target_link_libraries(chunktide_command PRIVATE chunktide_dry_run CLI11::CLI11)
