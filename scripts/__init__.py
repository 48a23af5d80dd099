"""Scripts that generate the files which ship with Evenhand."""
