include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/tenure)
install(EXPORT tenure NAMESPACE tenure:: FILE tenureTargets.cmake DESTINATION ${package_dir}
        CXX_MODULES_DIRECTORY modules COMPONENT development)
write_basic_package_version_file(${PROJECT_BINARY_DIR}/tenureConfigVersion.cmake
                                 COMPATIBILITY AnyNewerVersion)
file(RELATIVE_PATH lib_to_include ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
file(RELATIVE_PATH lib_to_bin ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_BINDIR})
configure_file(cmake/tenureConfig.cmake.in package/tenureConfig.cmake @ONLY)
configure_file(cmake/tenure.pc.in package/tenure.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/package/tenure.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig
        COMPONENT development)
install(FILES ${PROJECT_BINARY_DIR}/package/tenureConfig.cmake cmake/TenureKernels.cmake cmake/TenurePlugin.cmake
              cmake/plugin.map
              ${PROJECT_BINARY_DIR}/tenureConfigVersion.cmake
        DESTINATION ${package_dir} COMPONENT development)

# `cpack` in the build folder makes an archive of what `cmake --install` installs.
if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_PACKAGE_FILE_NAME tenure-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
  set(CPACK_VERBATIM_VARIABLES ON)
  include(CPack)
endif()
