# It is built where it runs, by that machine's nvcc. The bundle has its source and the headers.
install(FILES median.cu DESTINATION nvcc COMPONENT bundle EXCLUDE_FROM_ALL)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/modules/c/include/ ${PROJECT_SOURCE_DIR}/modules/tensor/include/
        DESTINATION include COMPONENT bundle EXCLUDE_FROM_ALL)
