//! SeaweedFS on loopback, as a real S3 server.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::world::{Ran, World, eventually_empty, finish, free_port, put};

pub const KEY: &str = "s3-key-4f1c";

pub struct S3 {
    endpoint: String,
    dir: PathBuf,
    server: Child,
}

/// False, with a word, where nothing can be mounted.
pub fn has_fuse() -> bool {
    let opened = fs::File::options().read(true).write(true).open("/dev/fuse");
    opened
        .inspect_err(|cause| drop(writeln!(std::io::stderr(), "skipping what needs FUSE: {cause}")))
        .is_ok()
}

impl S3 {
    /// It has the bucket `lab`, with the object `in/seed`.
    pub fn start(w: &World) -> Self {
        let dir = w.home.join("s3");
        let account = format!(
            r#"{{"name": "me", "credentials": [{{"accessKey": "me", "secretKey": "{KEY}"}}], "actions": ["Admin", "Read", "Write", "List"]}}"#
        );
        put(&dir.join("accounts.json"), format!(r#"{{"identities": [{account}]}}"#));
        let own = Path::new(env!("CARGO_TARGET_TMPDIR")).join("../seaweedfs/bin/weed");
        let mut weed = Command::new(if own.exists() { own } else { "weed".into() });
        weed.current_dir(&dir).args([
            "server",
            "-s3",
            "-dir=.",
            "-ip=127.0.0.1",
            "-master.telemetry=false",
            "-s3.port.iceberg=0",
        ]);
        weed.args([
            "-s3.config=accounts.json",
            "-s3.localSocket=s3.sock",
            "-filer.localSocket=filer.sock",
            "-master.peers=none",
            "-volume.max=50",
            "-master.volumeSizeLimitMB=64",
        ]);
        let port = free_port();
        weed.arg(format!("-s3.port={port}"));
        for name in [
            "s3.port.grpc",
            "master.port",
            "master.port.grpc",
            "volume.port",
            "volume.port.grpc",
            "filer.port",
            "filer.port.grpc",
        ] {
            weed.arg(format!("-{name}={}", free_port()));
        }
        let log = fs::File::create(dir.join("log")).unwrap();
        let server = weed.stderr(log.try_clone().unwrap()).stdout(log).spawn();
        let server = server.expect("SeaweedFS is not installed; scripts/test installs it");
        let s3 = Self { endpoint: format!("http://127.0.0.1:{port}"), dir, server };
        eventually_empty(|| match s3.rclone("rcat own:lab/in/seed", "seed\n") {
            Ran { code: 0, .. } => String::new(),
            failed => failed.stderr + &fs::read_to_string(s3.dir.join("log")).unwrap(),
        });
        s3
    }

    pub fn rclone(&self, line: &str, input: &str) -> Ran {
        let config = format!(
            "[own]\ntype = s3\nprovider = Other\nendpoint = {}\naccess_key_id = me\nsecret_access_key = {KEY}\n",
            self.endpoint
        );
        put(&self.dir.join("rclone.conf"), config);
        let mut command = Command::new("rclone");
        command.env_clear().env("PATH", "/usr/bin:/bin").current_dir(&self.dir);
        finish(
            command
                .args(["--config=rclone.conf", "--retries=1", "--low-level-retries=1"])
                .args(line.split(' ')),
            input,
        )
    }

    pub fn read(&self, path: &str) -> String {
        self.rclone(&format!("cat own:lab/{path}"), "").stdout
    }

    /// The flags with which a task reaches it.
    pub fn flags(&self) -> String {
        format!(
            "--env AWS_ENDPOINT_URL={} --env AWS_ACCESS_KEY_ID=me --secret AWS_SECRET_ACCESS_KEY={KEY}",
            self.endpoint
        )
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.server.id() as i32), signal).unwrap();
    }
}

impl Drop for S3 {
    fn drop(&mut self) {
        let _ = self.server.kill();
        let _ = self.server.wait();
    }
}
