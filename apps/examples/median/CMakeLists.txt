# This example is built by the nvcc of the machine that runs it. So the bundle has only its source
# and the headers.
install(FILES median.cu DESTINATION nvcc COMPONENT bundle EXCLUDE_FROM_ALL)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/modules/c/include ${PROJECT_SOURCE_DIR}/modules/tensor/include
        DESTINATION nvcc COMPONENT bundle
        EXCLUDE_FROM_ALL)
