from django.contrib.admin import apps


class AdminConfig(apps.AdminConfig):
    """Installed in place of django.contrib.admin, whose site it swaps for ours."""

    default = False
    default_site = "gpuledger.dashboard.admin_site.AdminSite"
