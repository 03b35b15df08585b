include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# What is installed finds LibTorch where it was at build time.
set(package_directory "${CMAKE_INSTALL_LIBDIR}/cmake/chunktide")
set_target_properties(chunktide PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON INSTALL_RPATH "${LibTorch_LIBRARY_DIR}")
install(TARGETS chunktide EXPORT chunktide INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(DIRECTORY include/chunktide TYPE INCLUDE)
install(EXPORT chunktide NAMESPACE chunktide:: FILE chunktide-targets.cmake DESTINATION "${package_directory}")

configure_package_config_file(cmake/chunktide-config.cmake.in chunktide-config.cmake
                              INSTALL_DESTINATION "${package_directory}")
write_basic_package_version_file(chunktide-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES cmake/FindLibTorch.cmake "${PROJECT_BINARY_DIR}/chunktide-config.cmake"
              "${PROJECT_BINARY_DIR}/chunktide-config-version.cmake" DESTINATION "${package_directory}")

if(SKBUILD)
  # In a wheel, LibTorch and the CUDA runtime are in the packages beside ours.
  set_target_properties(chunktide_python chunktide_command
                        PROPERTIES INSTALL_RPATH "$ORIGIN/../torch/lib;$ORIGIN/../nvidia/cu13/lib")
  install(TARGETS chunktide_python chunktide_command DESTINATION chunktide COMPONENT python)
  file(GENERATE OUTPUT built_for.txt CONTENT "${LibTorch_VERSION}")
  install(FILES "${PROJECT_BINARY_DIR}/built_for.txt" DESTINATION chunktide COMPONENT python)
elseif(CHUNKTIDE_COMMAND)
  set_target_properties(chunktide_command PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON INSTALL_RPATH "${LibTorch_LIBRARY_DIR}")
  install(TARGETS chunktide_command)
endif()
