"""Labels."""

# A short label for each kind of action that follows a drain.
BRIEFLY = {
    "save_bug_report": "nvidia-bug-report.sh",
    "save_logs": "save its logs",
    "reset_gpu": "reset the GPU",
    "reboot_node": "reboot",
    "inspect_hardware": "inspect the hardware",
    "repair_software": "repair the software",
    "run_diagnostics": "dcgmi diag",
    "test_links": "link test",
    "return_node": "return it",
}
