cmake_minimum_required(VERSION 3.24)
project(example LANGUAGES CXX)

find_package(sparse_ext REQUIRED)
add_executable(example example.cpp)
target_link_libraries(example PRIVATE sparse_ext::sparse_ext)
