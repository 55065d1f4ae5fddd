#!/bin/sh
# Stands as python and pip in the allocation's virtual environment, and completes that on first
# use. Every step can be repeated, because several nodes may get here at once. Run under
# its own name, it takes those places in $TOW_PYTHON.
if [ "${0##*/}" = python.sh ]; then
  [ ! -e "$TOW_PYTHON/pyvenv.cfg" ] || exit 0
  # By renaming, since a write could follow the link to the real Python that another node has just made.
  fresh=$TOW_PYTHON/.${SLURMD_NODENAME:-}-$$
  mkdir -p "$TOW_PYTHON/bin" "$fresh" && tee "$fresh/python" "$fresh/python3" "$fresh/pip" <"$0" >"$fresh/pip3" &&
    chmod +x "$fresh"/* && mv -f "$fresh"/* "$TOW_PYTHON/bin" && rmdir "$fresh"
  exit
fi
bin=${0%/*}
if [ ! -L "$bin/python3" ]; then
  others='' rest=$PATH:
  while [ -n "$rest" ]; do
    [ "${rest%%:*}" = "$bin" ] || others=${others:+$others:}${rest%%:*}
    rest=${rest#*:}
  done
  PATH=$others python3 - "${bin%/*}" <<'PYTHON' || exit
import glob, importlib.util, os, re, shlex, sys, sysconfig, uuid
root = sys.argv[1]
real = os.path.realpath(sys.executable)
packages = "%s/lib/python%d.%d/site-packages" % ((root,) + sys.version_info[:2])
os.makedirs(packages, exist_ok=True)

def put(path, text=None, link=None, mode=0o644):
    fresh = "%s/.%s" % (root, uuid.uuid4().hex)
    if link:
        os.symlink(link, fresh)
    else:
        with open(fresh, "w") as file:
            file.write(text)
        os.chmod(fresh, mode)
    os.replace(fresh, path)

if not os.path.lexists(root + "/lib64"):
    put(root + "/lib64", link="lib")
if not importlib.util.find_spec("pip"):
    folders = [sysconfig.get_path("stdlib") + "/ensurepip/_bundled", "/usr/share/python-wheels"]
    wheels = [wheel for folder in folders for wheel in glob.glob(folder + "/pip-*.whl")]
    put(packages + "/pip.pth", "".join(wheel + "\n" for wheel in wheels[:1]))

def is_own_tool(entry):
    if entry.name.startswith(("pip", "conda", "mamba")) or not entry.is_file() or entry.stat().st_size > 4096:
        return False
    with open(entry.path, "rb") as file:
        # Installers write the second form where a path may be too long for the first.
        found = re.match(r"#!(?:/bin/sh\n.{3}exec. [\"']?)?([^\"'\s]*)", os.fsdecode(file.read()))
    python = found.group(1) if found else ""
    return os.path.dirname(python) == os.path.dirname(sys.executable) and os.path.realpath(python) == real

# Tools such as torchrun name the Python that they were installed for, and would miss what pip adds here.
seen = set(os.listdir(root + "/bin"))
for folder in os.get_exec_path():
    if os.path.realpath(folder) in ("/usr/bin", "/bin", "/usr/sbin", "/sbin") or not os.access(folder, os.R_OK):
        continue
    for entry in os.scandir(folder) if os.path.isdir(folder) else []:
        if entry.name not in seen and os.access(entry.path, os.R_OK | os.X_OK) and is_own_tool(entry):
            put(root + "/bin/" + entry.name, '#!/bin/sh\nexec "${0%%/*}/python3" %s "$@"\n' % shlex.quote(entry.path), mode=0o755)
        seen.add(entry.name)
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
