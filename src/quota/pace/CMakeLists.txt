target_sources(quota_core PRIVATE
  # The policy, which knows nothing of the driver or the operating system.
  account.cc governor.cc meter.cc turn_page.cc
  # What binds it to them.
  driver.cc pacer.cc page_file.cc)
