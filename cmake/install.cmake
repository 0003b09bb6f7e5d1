# What `cmake --install` gives, or under scikit-build-core what goes into the wheel. Everything finds the
# library by a relative path, so the result can be moved.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set_target_properties(precast_provider PROPERTIES INSTALL_RPATH $ORIGIN)

if(SKBUILD)
  # A wheel cannot hold links, so the library is there under its soname alone.
  set_target_properties(native PROPERTIES INSTALL_RPATH $ORIGIN/lib)
  set_target_properties(precast_cli PROPERTIES INSTALL_RPATH $ORIGIN/../lib)
  install(TARGETS native LIBRARY DESTINATION precast)
  install(TARGETS precast precast_cli precast_provider RUNTIME DESTINATION precast/bin
          LIBRARY DESTINATION precast/lib NAMELINK_SKIP)
  install(FILES include/precast.h DESTINATION precast/include)
  return()
endif()

file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(precast_cli PROPERTIES INSTALL_RPATH $ORIGIN/${bin_to_lib})
install(TARGETS precast precast_static precast_cli precast_provider LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
install(FILES include/precast.h DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})

set(config_folder ${CMAKE_INSTALL_LIBDIR}/cmake/precast)
configure_package_config_file(cmake/precast-config.cmake.in precast-config.cmake INSTALL_DESTINATION ${config_folder}
                              PATH_VARS CMAKE_INSTALL_LIBDIR CMAKE_INSTALL_INCLUDEDIR)
write_basic_package_version_file(precast-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/precast-config.cmake ${PROJECT_BINARY_DIR}/precast-config-version.cmake
        DESTINATION ${config_folder})

file(RELATIVE_PATH pkgconfig_to_include ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/precast.pc.in precast.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/precast.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
