#!/bin/sh
# Stands as python and pip in the allocation's virtual environment, and completes that on first
# use. Every step can be repeated, because several nodes may get here at once.
bin=${0%/*}
if [ ! -L "$bin/python3" ]; then
  others='' rest=$PATH:
  while [ -n "$rest" ]; do
    [ "${rest%%:*}" = "$bin" ] || others=${others:+$others:}${rest%%:*}
    rest=${rest#*:}
  done
  PATH=$others python3 - "${bin%/*}" <<'PYTHON' || exit
import glob, importlib.util, os, sys, sysconfig, uuid
root = sys.argv[1]
real = os.path.realpath(sys.executable)
packages = "%s/lib/python%d.%d/site-packages" % ((root,) + sys.version_info[:2])
os.makedirs(packages, exist_ok=True)

def put(path, text=None, link=None):
    fresh = "%s/.%s" % (root, uuid.uuid4().hex)
    if link:
        os.symlink(link, fresh)
    else:
        with open(fresh, "w") as file:
            file.write(text)
    os.replace(fresh, path)

if not os.path.lexists(root + "/lib64"):
    put(root + "/lib64", link="lib")
if not importlib.util.find_spec("pip"):
    folders = [sysconfig.get_path("stdlib") + "/ensurepip/_bundled", "/usr/share/python-wheels"]
    wheels = [wheel for folder in folders for wheel in glob.glob(folder + "/pip-*.whl")]
    put(packages + "/pip.pth", "".join(wheel + "\n" for wheel in wheels[:1]))
settings = "home = %s\ninclude-system-site-packages = true\nversion = %d.%d.%d\n"
put(root + "/pyvenv.cfg", settings % ((os.path.dirname(real),) + sys.version_info[:3]))
put(root + "/bin/python", link=real)
put(root + "/bin/python3", link=real)
PYTHON
fi
case ${0##*/} in
  pip*) exec "$bin/python3" -m pip "$@" ;;
  *) exec "$bin/python3" "$@" ;;
esac
