"""Headless Chromium and Firefox, which resolve no host names and send no telemetry."""

import os
import shutil

import pytest
from selenium import webdriver


def start_chromium(download_directory):
    options = webdriver.ChromeOptions()
    options.binary_location = _find_program("chromium", "chromium-browser")
    for flag in (
        "--headless",
        "--disable-dev-shm-usage",
        "--disable-background-networking",
        "--disable-component-update",
        "--host-resolver-rules=MAP * ~NOTFOUND",
    ):
        options.add_argument(flag)
    if hasattr(os, "geteuid") and os.geteuid() == 0:  # the sandbox cannot start as root
        options.add_argument("--no-sandbox")
    preferences = {
        "download.default_directory": str(download_directory),
        "profile.default_content_setting_values.automatic_downloads": 1,
    }
    options.add_experimental_option("prefs", preferences)
    return webdriver.Chrome(options, webdriver.ChromeService(_find_program("chromedriver")))


def start_firefox(download_directory):
    options = webdriver.FirefoxOptions()
    options.binary_location = _find_program("firefox-esr", "firefox")
    options.add_argument("--headless")
    for name, value in {
        "browser.download.dir": str(download_directory),
        "browser.download.folderList": 2,  # selects browser.download.dir
        "browser.download.alwaysOpenPanel": False,
        "datareporting.policy.dataSubmissionEnabled": False,
        "network.captive-portal-service.enabled": False,
        "network.connectivity-service.enabled": False,
        "network.dns.disabled": True,
        "network.proxy.type": 0,
    }.items():
        options.set_preference(name, value)
    return webdriver.Firefox(options, webdriver.FirefoxService(_find_program("geckodriver")))


def _find_program(*names):
    """Return the path of the first of `names` on PATH, so that Selenium downloads no binary."""
    return next(filter(None, map(shutil.which, names)), None) or pytest.skip(f"needs {names[0]}")
