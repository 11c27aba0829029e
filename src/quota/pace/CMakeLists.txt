target_sources(quota_core PRIVATE
  # The policy, which knows nothing of the driver or the operating system.
  account.cc cashier.cc governor.cc meter.cc stalls.cc turn.cc turn_page.cc
  # What binds it to them.
  driver.cc gpu_pacer.cc pacer.cc page_file.cc)
