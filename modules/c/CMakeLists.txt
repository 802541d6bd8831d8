tenure_module(INTERFACE c.cppm INTERNAL object.cppm pointer_table.cppm
              SOURCES handles.cpp kernels.cpp launch.cpp linked.cpp memory.cpp pointer_table.cpp
                      pointers.cpp work.cpp)
set_property(SOURCE handles.cpp TARGET_DIRECTORY tenure
             PROPERTY COMPILE_DEFINITIONS TENURE_PROJECT_VERSION="${PROJECT_VERSION}")
target_include_directories(tenure PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
install(DIRECTORY include/tenure TYPE INCLUDE COMPONENT development)

# The library without its modules, for any compiler. tenureConfig.cmake defines it when installed.
add_library(tenure_cu INTERFACE)
add_library(tenure::cu ALIAS tenure_cu)
target_include_directories(tenure_cu INTERFACE include ../tensor/include)
target_link_libraries(tenure_cu INTERFACE $<LINK_ONLY:tenure>)
