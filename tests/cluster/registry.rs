//! Debian's docker-registry on loopback, and sandboxes that can run its images.

use std::fs;
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use crate::world::{World, eventually, finish, free_port, put};

#[derive(Clone, Copy, PartialEq)]
pub enum Runtime {
    Pyxis,
    Apptainer,
}

/// Makes a test of each function for each runtime.
macro_rules! on_both_runtimes {
    ($($test:ident),* $(,)?) => {
        mod apptainer {$(
            #[test]
            fn $test() {
                super::$test($crate::registry::Runtime::Apptainer)
            }
        )*}
        mod pyxis {$(
            #[test]
            #[ignore = "needs Pyxis: set TOW_TEST_PYXIS to its spank_pyxis.so"]
            fn $test() {
                super::$test($crate::registry::Runtime::Pyxis)
            }
        )*}
    };
}
pub(crate) use on_both_runtimes;

impl Runtime {
    pub fn sandbox(self) -> World {
        self.sandbox_with("")
    }

    pub fn sandbox_with(self, pyxis_options: &str) -> World {
        let w = match self {
            Self::Pyxis => {
                let plugin = std::env::var("TOW_TEST_PYXIS").unwrap();
                World::sandbox_with(&[("TOW_TEST_PYXIS", &format!("{plugin} {pyxis_options}"))])
            }
            Self::Apptainer => World::sandbox(),
        };
        self.prepare(&w);
        w
    }

    pub fn name(self) -> &'static str {
        if self == Self::Pyxis { "pyxis" } else { "apptainer" }
    }

    /// The nodes' scratch files, enroot's containers among them, go to `nodes` in the world's home.
    pub fn prepare(self, w: &World) {
        if self == Self::Apptainer {
            // Root would take Apptainer's privileged path, which no cluster's user does.
            let as_user = "[[ $UID != 0 || $(</proc/self/uid_map) != *4294967295 ]] || as='unshare -U --map-user=65534 --map-group=65534'";
            w.wrap(
                "apptainer",
                &format!("{as_user}\n{QUICK_SQUASH}\nexec $as {} \"$@\"", apptainer().display()),
            );
        }
        fs::create_dir(w.home.join("nodes")).unwrap();
        put(
            &w.home.join(".sky/config.yaml"),
            format!("slurm: {{tmpdir: {}/nodes}}", w.home.display()),
        );
    }
}

/// Compressing an image well costs more than the rest of its test.
const QUICK_SQUASH: &str = "export APPTAINER_MKSQUASHFS_ARGS='-noD -noF'";

pub fn apptainer() -> PathBuf {
    let own = Path::new(env!("CARGO_TARGET_TMPDIR")).join("../apptainer/bin");
    let path = std::env::var_os("PATH").unwrap();
    let mut places =
        [own].into_iter().chain(std::env::split_paths(&path)).map(|p| p.join("apptainer"));
    places.find(|path| path.exists()).expect("Apptainer is not installed; scripts/test installs it")
}

pub struct Registry {
    pub host: String,
    url: String,
    log: PathBuf,
    server: Child,
}

impl Registry {
    pub fn start(w: &World, password: Option<&str>) -> Self {
        let host = format!("127.0.0.1:{}", free_port());
        let dir = w.home.join(format!("registry-{host}").replace(':', "-"));
        let mut config = format!(
            "version: 0.1\nlog: {{level: error}}\nhttp: {{addr: '{host}'}}\nstorage: {{filesystem: {{rootdirectory: {}}}}}\n",
            dir.display()
        );
        let mut account = String::new();
        if let Some(password) = password {
            let line = finish(w.command("htpasswd").args(["-nbB", "me", password]), "").exits(0);
            put(&dir.join("users"), line.stdout);
            config += &format!(
                "auth: {{htpasswd: {{realm: 'http://{host}', path: {}/users}}}}",
                dir.display()
            );
            account = format!(
                "me:{}@",
                password.bytes().map(|b| format!("%{b:02x}")).collect::<String>()
            );
        }
        put(&dir.join("config.yaml"), config);
        let log = dir.join("log");
        let file = fs::File::create(&log).unwrap();
        let mut command = Command::new("docker-registry");
        command.arg("serve").arg(dir.join("config.yaml")).stderr(file.try_clone().unwrap());
        let server = command.stdout(file).spawn().unwrap();
        eventually(|| TcpStream::connect(&host).is_ok());
        Self { url: format!("http://{account}{host}"), host, log, server }
    }

    /// Builds and pushes an image: `NAME:TAG KIND [VARIABLE=VALUE...]`. Returns its digest.
    pub fn push(&self, image: &str) -> String {
        let mut push = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/images/push"));
        finish(push.arg(&self.url).args(image.split(' ')), "").exits(0).stdout.trim().into()
    }

    /// A registry with one busybox image, and the flag that names it.
    pub fn with_busybox(w: &World) -> (Self, String) {
        let registry = Self::start(w, None);
        registry.push("lab/box:1 busybox");
        let flag = format!("--image-id docker:{}/lab/box:1", registry.host);
        (registry, flag)
    }

    /// How often a manifest was fetched.
    pub fn fetches(&self) -> usize {
        let log = fs::read_to_string(&self.log).unwrap();
        log.lines()
            .filter(|line| line.contains("\"GET /v2/") && line.contains("/manifests/"))
            .count()
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        let _ = self.server.kill();
        let _ = self.server.wait();
    }
}
