# Builds against an installed copy: cmake -S . -B build -DCMAKE_PREFIX_PATH=PREFIX
cmake_minimum_required(VERSION 3.20)
project(stream_wav LANGUAGES C)

find_package(compressproj REQUIRED)

# Not every packaging of libsndfile has a file for find_package.
find_path(SNDFILE_HEADERS sndfile.h)
find_library(SNDFILE sndfile)
if(NOT SNDFILE_HEADERS OR NOT SNDFILE)
  message(FATAL_ERROR "The example needs libsndfile. On Debian or Ubuntu: apt install libsndfile1-dev")
endif()
include_directories(${SNDFILE_HEADERS})
link_libraries(${SNDFILE})

add_executable(stream_wav stream_wav.c)
target_link_libraries(stream_wav PRIVATE compressproj::compressproj m)

add_executable(stream_wav_static stream_wav.c)
target_link_libraries(stream_wav_static PRIVATE compressproj::compressproj_static)
