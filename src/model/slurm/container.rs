//! Reads why a container did not start from what Pyxis, enroot or Apptainer printed.

/// The batch script's last words when it gives up.
const GAVE_UP: &str = "the container did not start";

const LOGIN: &str = "the registry did not let you in: check the image's name, and for a private one the values of SKYPILOT_DOCKER_USERNAME, _PASSWORD and _SERVER (ECR also needs enroot 4). One that exists only in your own Docker must be pushed, or copied over as a .sqsh or .sif";

const HINTS: &[(&[&str], &str)] = &[
    (
        &["no space left", "quota exceeded", "failed to write"],
        "the path named above is full; `tow clean` frees the image cache, and the settings `image_cache` and `tmpdir` move it and the unpacked copy. enroot's own paths are the admins' to set",
    ),
    (&["the setting `tmpdir`"], "`tmpdir` must be a place that every node can write to"),
    (&["401", "403", "unauthorized", "denied: ", "authentication required"], LOGIN),
    (
        &["404", "manifest unknown", "manifest_unknown", "name_unknown"],
        "the registry has no such image or tag; check `image_id`",
    ),
    (
        &["resolve host", "no such host", "failed to connect", "dial tcp", "timed out"],
        "the registry is out of reach; if only the login node has the internet, set `image_import: login`",
    ),
    (&["source path does not exist"], "check `volumes` and the setting `container_mounts`"),
    (&["invalid image reference"], "the site's importer may want the setting `image_uri: docker`"),
    (
        &["unrecognized option '--container-env"],
        "Pyxis is older than 0.15; ask the admins to upgrade it, or set `container_runtime: apptainer`",
    ),
    (
        &["unrecognized option '--container", "enroot: command not found", "'apptainer': no such"],
        "the container runtime is not set up on the compute nodes; `tow check --deep --image-id IMAGE` shows the admins",
    ),
    (&["no such file or directory"], "check that the image's path is one that compute nodes share"),
    (
        &[": killed", "out of memory"],
        "unpacking the image may need more memory; ask for it with --memory",
    ),
    (&["exec format error"], "the image is for another processor than the nodes have"),
];

pub fn did_not_start(log: &str) -> bool {
    log.contains(GAVE_UP)
}

/// The log without what each node repeats, and then the next step.
pub fn explain(log: &str) -> Vec<String> {
    let noise =
        [GAVE_UP, "spank", "printing enroot log", "failed with error code", "Exited with exit"];
    let lines = log.lines().filter(|line| !noise.iter().any(|words| line.contains(words)));
    let bare = lines.map(|line| line.rsplit_once("pyxis: ").map_or(line, |(_, own)| own).trim());
    let once: indexmap::IndexSet<&str> = bare.filter(|line| !line.is_empty()).collect();
    once.into_iter().map(String::from).chain([format!("hint: {}", hint(log))]).collect()
}

pub fn hint(log: &str) -> &'static str {
    let log = log.to_lowercase();
    // A status code counts only as a word of its own: digests and ports are full of digits.
    let has = |sign: &&str| match sign.parse::<u16>() {
        Ok(_) => log.split_whitespace().any(|word| word == *sign),
        Err(_) => log.contains(sign),
    };
    // After a wrong password, enroot may end with no word of its own.
    if log.contains("authenticating with user") && !log.contains("succeeded") {
        return LOGIN;
    }
    let known = HINTS.iter().find(|(signs, _)| signs.iter().any(has));
    known.map_or(
        "the image needs `sh`; if the site cannot import it, name a .sqsh or .sif file that was made elsewhere",
        |(_, hint)| hint,
    )
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_runtimes_words_choose_the_hint() {
        for (log, expected) in [
            (
                "[ERROR] URL https://r/v2/a/manifests/1 returned error code: 401 Unauthorized",
                "_PASSWORD",
            ),
            (
                "[ERROR] URL http://r:40100/v2/a/manifests/1 returned error code: 404 Not Found",
                "no such image",
            ),
            ("curl: (6) Could not resolve host: nvcr.io", "image_import: login"),
            ("tar: 1/usr/lib/x: Cannot write: No space left on device", "is full"),
            (
                "tow: cannot write to /x on a2; choose another directory with the setting `tmpdir`",
                "every node",
            ),
            ("srun: unrecognized option '--container-image=a'", "compute nodes"),
            ("srun: error: a1: task 0: Killed", "--memory"),
            ("enroot-aufs2ovlfs: failed to create opaque ovlfs whiteout", ".sqsh"),
        ] {
            assert!(super::hint(log).contains(expected), "{log}");
        }
    }
}
