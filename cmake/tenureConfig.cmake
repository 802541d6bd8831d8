include(CMakeFindDependencyMacro)
find_dependency(Threads)

include(${CMAKE_CURRENT_LIST_DIR}/tenureTargets.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/TenureKernels.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/TenurePlugin.cmake)
