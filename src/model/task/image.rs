//! The `image_id` field.

use indexmap::IndexMap;

use super::{Reference, is_image_file};
use crate::model::settings::Settings;
use crate::model::yaml::{Entry, Report, Value};

/// Unless the setting `default_image` names another. It is Ubuntu, with conda and git.
pub(super) const DEFAULT_IMAGE: &str = "docker:condaforge/miniforge3:latest";
/// The `image_id` that stands for the setting.
const DEFAULT: &str = "default";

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

    /// What `default_image` comes to on each site. `None` if it is `none` everywhere.
    pub fn default_of(settings: &Settings) -> Option<Self> {
        let on = |site: &str| (site.to_string(), Self::named(DEFAULT, site, settings));
        let all = Self(settings.sites().chain([""]).map(on).collect());
        all.0.values().any(|id| container(id).is_some()).then_some(all)
    }

    /// One `image_id` as typed, with `default` filled in for that site.
    pub fn named(id: &str, site: &str, settings: &Settings) -> String {
        if id == DEFAULT {
            settings.resolve(site, None).default_image.unwrap_or(DEFAULT_IMAGE.into())
        } else {
            id.into()
        }
    }

    pub fn is_default(&self) -> bool {
        self.0.values().any(|id| id == DEFAULT)
    }

    /// Replaces each `default`.
    pub(super) fn fill_in(&mut self, default: &Self) {
        let on =
            |site: &str| default.0.get(site).or(default.0.get("")).cloned().unwrap_or_default();
        if self.0.get("").is_some_and(|id| id == DEFAULT) {
            for site in default.0.keys() {
                self.0.entry(site.clone()).or_insert(DEFAULT.into());
            }
        }
        self.0.iter_mut().filter(|(_, id)| *id == DEFAULT).for_each(|(site, id)| *id = on(site));
    }

    /// The container to run on `site`, without its `docker:`.
    pub fn container(&self, site: &str) -> Option<&str> {
        self.0.get(site).or(self.0.get("")).and_then(|id| container(id))
    }

    /// An id that names a cloud's disk image instead of a container.
    pub fn machine_image(&self) -> Option<&str> {
        self.0
            .values()
            .map(String::as_str)
            .find(|id| container(id).is_none() && ![DEFAULT, "none"].contains(id))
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
