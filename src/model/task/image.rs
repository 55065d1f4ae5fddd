//! The `image_id` field.

use indexmap::IndexMap;

use super::{Reference, is_image_file};
use crate::model::yaml::{Entry, Report, Value};

/// An image for every site (the key ""), or one per site. Values keep their `docker:`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Image(pub IndexMap<String, String>);

impl Image {
    pub fn read(entry: &Entry, report: &mut Report) -> Option<Self> {
        let mut images = IndexMap::new();
        let Value::Map(pairs) = &entry.node.value else {
            images.insert(String::new(), report.text(entry)?.trim().to_string());
            return Some(Self(images));
        };
        for pair in pairs {
            let Some(image) = report.text(pair) else { continue };
            match pair.key.as_str() {
                "docker" => images.insert(
                    String::new(),
                    format!("docker:{}", image.trim_start_matches("docker:")),
                ),
                site => images.insert(site.into(), image.into()),
            };
        }
        (!images.is_empty()).then_some(Self(images))
    }

    /// The container to run on `site`, without its `docker:`.
    pub fn container(&self, site: &str) -> Option<&str> {
        self.0.get(site).or(self.0.get("")).and_then(|id| container(id))
    }

    /// An id that names a cloud's disk image instead of a container.
    pub fn machine_image(&self) -> Option<&str> {
        self.0.values().map(String::as_str).find(|id| container(id).is_none())
    }

    /// What is wrong with a container's name, and what to do.
    pub fn flaw(&self) -> Option<(String, &'static str)> {
        self.0.values().filter_map(|id| container(id)).find_map(|name| match is_image_file(name) {
            true if name.starts_with('/') || name.starts_with("~/") => None,
            true => Some((
                format!("the image {name} is a file, but its path is not absolute"),
                "give its full path on the cluster",
            )),
            false => Reference::parse(name).is_none().then(|| {
                let form = "write [REGISTRY/]NAME[:TAG][@sha256:DIGEST], with NAME in lower case";
                (format!("`{name}` is not an image's name"), form)
            }),
        })
    }

    pub fn placeholder(&self) -> Option<&str> {
        let odd = |c: char| c.is_control() || "$<>{}".contains(c);
        self.0.values().map(String::as_str).find(|id| id.contains(odd))
    }
}

fn container(id: &str) -> Option<&str> {
    let named = id.strip_prefix("docker://").or(id.strip_prefix("docker:"));
    named
        .or((id.ends_with(".sqsh") || id.ends_with(".sif")).then_some(id))
        .filter(|name| !name.is_empty())
}
