# What an installation holds besides the programs. package.py packs whatever is installed.
add_subdirectory(${PROJECT_SOURCE_DIR}/man man)

install(FILES ${PROJECT_SOURCE_DIR}/deploy/systemd/gpusliced.service
  ${PROJECT_SOURCE_DIR}/deploy/systemd/gpuslice-metrics.service DESTINATION lib/systemd/system)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/deploy/monitoring DESTINATION share/gpuslice)
install(FILES config.yaml DESTINATION share/gpuslice)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/docs/ DESTINATION share/doc/gpuslice OPTIONAL
  PATTERN *.py EXCLUDE)
# config.yaml names this page by its path in release 0.1.0. Mending that comment would make dpkg
# stop the upgrade with a question wherever the file has been edited, so the page is there too.
install(FILES ${PROJECT_SOURCE_DIR}/docs/reference/configuration.md
  DESTINATION share/doc/gpuslice OPTIONAL)
install(FILES ${PROJECT_SOURCE_DIR}/LICENSE DESTINATION share/doc/gpuslice OPTIONAL)

foreach(program gpuslice gpusliced)
  install(FILES completions/gpuslice.bash
    DESTINATION share/bash-completion/completions RENAME ${program})
  install(FILES completions/gpuslice.fish
    DESTINATION share/fish/vendor_completions.d RENAME ${program}.fish)
endforeach()
install(FILES completions/gpuslice.zsh DESTINATION share/zsh/site-functions RENAME _gpuslice)
