file(GLOB data_sources CONFIGURE_DEPENDS *.cc)
add_library(chunktide_data STATIC ${data_sources})
target_include_directories(chunktide_data PUBLIC ..)
target_link_libraries(chunktide_data PUBLIC chunktide_core)
