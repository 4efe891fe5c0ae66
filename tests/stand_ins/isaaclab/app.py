launches = []


class AppLauncher:
    def __init__(self, **settings):
        launches.append(settings)
