# The library, its headers and the package that find_package(billfish) reads.
include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/billfish)
install(TARGETS billfish EXPORT billfish)
install(DIRECTORY include/billfish TYPE INCLUDE)
install(FILES LICENSE DESTINATION ${CMAKE_INSTALL_DATAROOTDIR}/doc/billfish)  # TYPE DOC may be a parent's folder

# The library has no public dependency, so its exported target is the whole package.
install(EXPORT billfish NAMESPACE billfish:: FILE billfishConfig.cmake DESTINATION ${package_dir})
write_basic_package_version_file(billfishConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/billfishConfigVersion.cmake DESTINATION ${package_dir})

if(SKBUILD AND PROJECT_IS_TOP_LEVEL)
  # Python reads it at its start, which is how BILLFISH_DEEP_GEMM reaches any engine's workers.
  install(FILES python/billfish_deep_gemm.pth DESTINATION ${SKBUILD_PLATLIB_DIR})
  # A process must have one OpenMP runtime, so a wheel brings none. It takes torch's, or else the system's.
  set_property(TARGET billfish billfish_program APPEND PROPERTY INSTALL_RPATH $ORIGIN/../../torch/lib)
endif()
