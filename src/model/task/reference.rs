//! A container image's name, in any of the ways in which Docker and enroot spell it.

use std::sync::LazyLock;

use regex_lite::Regex;

use super::Variables;
use crate::base::error::{Error, Result};

/// The variables that log in to a private registry.
pub const LOGIN_VARIABLES: [&str; 3] =
    ["SKYPILOT_DOCKER_USERNAME", "SKYPILOT_DOCKER_PASSWORD", "SKYPILOT_DOCKER_SERVER"];
const HUB: &str = "registry-1.docker.io";
const HUB_NAMES: [&str; 4] = [HUB, "docker.io", "index.docker.io", "registry.hub.docker.com"];

static NAME: LazyLock<Option<Regex>> = LazyLock::new(|| {
    let name =
        r"^([a-z0-9][a-z0-9._/-]*)(?::([A-Za-z0-9_][\w.-]*))?(?:[@:](sha256:[0-9a-f]{64}))?$";
    Regex::new(name).ok()
});

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Reference {
    /// enroot's `USER@`, which picks a line of the user's own credentials file.
    user: Option<String>,
    /// `None` if the name has none, which means Docker Hub.
    registry: Option<String>,
    path: String,
    tag: Option<String>,
    digest: Option<String>,
}

/// Whether an image is a file on the cluster, not a name in a registry.
pub fn is_image_file(image: &str) -> bool {
    image.starts_with(['/', '.', '~']) || image.ends_with(".sqsh") || image.ends_with(".sif")
}

impl Reference {
    pub fn parse(text: &str) -> Option<Self> {
        let (user, text) = match text.split_once('@') {
            Some((user, rest)) if !rest.starts_with("sha256:") => (Some(user), rest),
            _ => (None, text),
        };
        let is_host = |host: &&str| host.contains(['.', ':']) || *host == "localhost";
        let split = text.split_once('#').or(text.split_once('/').filter(|(host, _)| is_host(host)));
        let (registry, name) = split.map_or((None, text), |(host, name)| (Some(host), name));
        let plain = |word: &str| {
            !word.is_empty()
                && word.chars().all(|c| c.is_ascii_alphanumeric() || "._:-$".contains(c))
        };
        if !registry.into_iter().chain(user).all(plain) {
            return None;
        }
        let parts = NAME.as_ref()?.captures(name)?;
        let part = |index| parts.get(index).map(|found| found.as_str().to_string());
        Some(Self {
            user: user.map(String::from),
            registry: registry.map(host_name),
            path: part(1).filter(|path| path.split('/').all(|piece| !piece.is_empty()))?,
            tag: part(2),
            digest: part(3),
        })
    }

    /// As in SkyPilot, a name with no registry is on the one that the task logs in to.
    pub fn on_server(mut self, login: Option<&Login>) -> Self {
        if let Some(login) = login.filter(|_| self.registry.is_none()) {
            self.registry = Some(login.host.clone());
            if !self.path.starts_with(&login.prefix) {
                self.path.insert_str(0, &login.prefix);
            }
        }
        self
    }

    pub fn host(&self) -> &str {
        self.registry.as_deref().unwrap_or(HUB)
    }

    fn spelled(&self, after_registry: char, before_digest: char) -> String {
        let registry = self.registry.as_ref().filter(|host| *host != HUB);
        let registry = registry.map(|host| format!("{host}{after_registry}")).unwrap_or_default();
        // No runtime takes both a tag and a digest in all its versions.
        let version = match (&self.digest, &self.tag) {
            (Some(digest), _) => format!("{before_digest}{digest}"),
            (None, Some(tag)) => format!(":{tag}"),
            (None, None) => String::new(),
        };
        format!("{registry}{}{version}", self.path)
    }

    pub fn for_docker(&self) -> String {
        self.spelled('/', '@')
    }

    /// With `#`, and a digest where a tag goes, which enroot 3 reads too.
    pub fn for_enroot(&self, docker_style: bool) -> String {
        let name = if docker_style { self.for_docker() } else { self.spelled('#', ':') };
        self.user.as_ref().map(|user| format!("{user}@")).unwrap_or_default() + &name
    }

    /// The start of a file name that all spellings of one image share.
    pub fn key(&self) -> String {
        let path = match self.host() {
            HUB => self.path.trim_start_matches("library/"),
            _ => &self.path,
        };
        let version = self.digest.as_deref().or(self.tag.as_deref()).unwrap_or("latest");
        let hash = blake3::hash(format!("{}/{path} {version}", self.host()).as_bytes()).to_hex();
        let readable = format!("{path}+{version:.19}").replace(['/', ':'], "+");
        format!("{readable:.100}.tow-{}", &hash[..12])
    }

    /// Roughly the image's name, from that of a file in the cache.
    pub fn name_in(file: &str) -> Option<String> {
        let readable = file.rsplit_once(".tow-")?.0.replace("+sha256+", "@sha256:");
        Some(match readable.rsplit_once('+').filter(|_| !readable.contains('@')) {
            Some((path, tag)) => format!("{}:{tag}", path.replace('+', "/")),
            None => readable.replace('+', "/"),
        })
    }
}

fn host_name(host: &str) -> String {
    let host = host.to_lowercase();
    if host.is_empty() || HUB_NAMES.contains(&host.as_str()) { HUB.into() } else { host }
}

/// A task's account at a registry.
#[derive(Clone)]
pub struct Login {
    pub user: String,
    pub password: String,
    pub host: String,
    /// What follows the host in the server's name, with a final `/`.
    prefix: String,
}

impl Login {
    pub fn of(variables: &Variables) -> Result<Option<Self>> {
        let (user, password, server) = match LOGIN_VARIABLES.map(|name| variables.get(name)) {
            [None, None, None] => return Ok(None),
            [Some(user), Some(password), server] => (user, password, server.unwrap_or_default()),
            _ => {
                return Err(Error::new("the login to the image's registry is incomplete")
                    .hint(format!("set all of {}", crate::base::text::list(LOGIN_VARIABLES))));
            }
        };
        let server = server.split_once("://").map_or(server, |(_, rest)| rest).trim();
        let (host, prefix) = server.split_once('/').unwrap_or((server, ""));
        let prefix = match prefix.trim_matches('/') {
            "" | "v1" | "v2" => String::new(),
            prefix => format!("{prefix}/"),
        };
        if Reference::parse(&format!("{}#{prefix}a", host_name(host))).is_none() {
            return Err(Error::new(format!("{} is not a registry's name", LOGIN_VARIABLES[2]))
                .hint("give its host, such as nvcr.io or docker.io"));
        }
        Ok(Some(Self {
            user: user.into(),
            password: password.into(),
            host: host_name(host),
            prefix,
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::task::Assignment;

    #[test]
    fn every_form_is_spelled_for_each_runtime_and_reads_back_the_same() {
        let sha = format!("sha256:{}", "a1".repeat(32));
        for (typed, enroot, docker) in [
            ("ubuntu:22.04", "ubuntu:22.04", "ubuntu:22.04"),
            ("docker.io/pytorch/pytorch", "pytorch/pytorch", "pytorch/pytorch"),
            (
                "nvcr.io/nvidia/pt:24.12-py3",
                "nvcr.io#nvidia/pt:24.12-py3",
                "nvcr.io/nvidia/pt:24.12-py3",
            ),
            ("nvcr.io#nvidia/pt", "nvcr.io#nvidia/pt", "nvcr.io/nvidia/pt"),
            ("host:5000/a/b", "host:5000#a/b", "host:5000/a/b"),
            ("localhost/a", "localhost#a", "localhost/a"),
            ("me@ghcr.io#a/b:v1", "me@ghcr.io#a/b:v1", "ghcr.io/a/b:v1"),
            ("ghcr.io/a/b:v1@SHA", "ghcr.io#a/b:SHA", "ghcr.io/a/b@SHA"),
            ("ubuntu@SHA", "ubuntu:SHA", "ubuntu@SHA"),
        ] {
            let [typed, enroot, docker] = [typed, enroot, docker].map(|t| t.replace("SHA", &sha));
            let reference = Reference::parse(&typed).unwrap();
            assert_eq!([reference.for_enroot(false), reference.for_docker()], [&*enroot, &*docker]);
            let again = Reference::parse(&enroot).unwrap();
            assert_eq!((again.for_enroot(false), again.key()), (enroot, reference.key()));
        }
        let key = |text| Reference::parse(text).unwrap().key();
        assert_eq!(key("ubuntu"), key("docker.io/library/ubuntu:latest"));
        assert_ne!(key("a.io/x"), key("b.io/x"));
        for bad in ["Ubuntu", "a b", "a:", "a//b", "a.io#b#c", "a@sha256:12", "-a", "a;b.io/c"] {
            assert_eq!(Reference::parse(bad), None, "{bad}");
        }
    }

    #[test]
    fn a_name_without_a_registry_is_on_the_server_of_the_login() {
        for (server, image, expected) in [
            ("https://index.docker.io/v1/", "me/a", "me/a"),
            ("nvcr.io", "nvidia/a", "nvcr.io/nvidia/a"),
            ("gcr.io/project", "a", "gcr.io/project/a"),
            ("gcr.io", "ghcr.io/a", "ghcr.io/a"),
        ] {
            let mut variables = Variables::default();
            for (name, value) in LOGIN_VARIABLES.into_iter().zip(["me", "pw", server]) {
                let assignment =
                    Assignment { name: name.into(), value: value.into(), secret: false };
                variables.assign(&assignment).unwrap();
            }
            assert_eq!(variables.plain().count(), 0);
            let login = Login::of(&variables).unwrap();
            let placed = Reference::parse(image).unwrap().on_server(login.as_ref());
            assert_eq!(placed.for_docker(), expected);
        }
    }
}
