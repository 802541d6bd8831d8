tenure_example(demo demo.cpp PLUGINS copy cuda dlpack graph host nvrtc)
