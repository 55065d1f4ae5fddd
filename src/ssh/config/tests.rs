//! The oracle is OpenSSH itself: `ssh -G` prints what a configuration means to it.

use super::*;
use crate::base::caller::Origin;

#[test]
fn entries_mean_what_they_mean_to_ssh() {
    let scratch = tempfile::tempdir().unwrap();
    let (path, included) = (scratch.path().join("config"), scratch.path().join("more.conf"));
    std::fs::write(&included, "User included\nHost other\nPort 9\n").unwrap();
    let origin = Origin::of_this_process();
    for text in [
        "Host b a\n HostName %h.Example.org\n User one\n User two\nHost *\n Port 2200\n User three",
        "host=a\nPORT = 23 # why\n\tuser \"x#y\"\n AddKeysToAgent confirm\n ServerAliveInterval 1m",
        "Host * !a\n User no\nHost ?\n User yes\n ProxyJump none",
        "Host a\n HostName real\nMatch host real !user nobody\n Port 7\nMatch originalhost b\n User b",
        "Match final host real\n User late\nHost a\n HostName real\nMatch exec false\n Port 1\nMatch exec \"test %n = a\"\n Port 2",
        "Host a\n Include DIR/*.conf\n Port 8",
        "Host b\n Include DIR/*.conf\nHost a\n Port 8",
    ] {
        let text = text.replace("DIR", scratch.path().to_str().unwrap());
        std::fs::write(&path, &text).unwrap();
        let config = Config::parse(&path, &text, &origin).unwrap();
        let entry = config.entry("a", &|| Ok(Config::default()), &origin).unwrap();
        #[expect(clippy::disallowed_methods, reason = "the oracle")]
        let theirs = std::process::Command::new("ssh")
            .args(["-G", "-F"])
            .arg(&path)
            .arg("a")
            .output()
            .unwrap();
        let theirs = String::from_utf8(theirs.stdout).unwrap();
        for ours in [
            format!("hostname {}", entry.hostname),
            format!("user {}", entry.user),
            format!("port {}", entry.port),
        ] {
            assert!(theirs.lines().any(|line| line == ours), "{ours} for\n{text}");
        }
        assert_eq!(entry.route, Route::Direct);
    }
}

#[test]
fn only_names_are_sites_and_slips_warn() {
    let config =
        Config::parse(Path::new("c"), "Host a b *.x !c\nHostnme x\nHost a", &Origin::default())
            .unwrap();
    assert_eq!(config.aliases(), ["a", "b"]);
    assert_eq!(
        config.warnings,
        ["c:2: the unknown keyword `Hostnme` is ignored; did you mean `HostName`?"]
    );
}
