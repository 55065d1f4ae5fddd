//! Generates docs/openapi.json from the types. `TOW_TEST_UPDATE=1 cargo test --lib openapi` writes it anew.

use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, SchemaGenerator};
use serde_json::{Map, Value, json};

use crate::base::error::Error;

pub struct Document {
    generator: SchemaGenerator,
    paths: Map<String, Value>,
}

impl Document {
    pub fn add<Request: JsonSchema, Reply: JsonSchema>(&mut self, route: &str) {
        if !route.starts_with("/v1/") {
            return;
        }
        let mut request = Request::json_schema(&mut self.generator).to_value();
        let summary = request.as_object_mut().unwrap().remove("description").expect(route);
        request["properties"]["origin"] = self.generator.subschema_for::<super::Origin>().into();
        let line = json!({"type": "object", "properties": {
            "result": self.generator.subschema_for::<Reply>(),
            "error": self.generator.subschema_for::<Error>(),
        }});
        let operation = json!({
            "summary": summary,
            "requestBody": {"content": {"application/json": {"schema": request}}},
            "responses": {"200": {
                "description": "An object on each line. The last has `result` or `error`.",
                "content": {"application/x-ndjson": {"schema": line}},
            }},
        });
        self.paths.insert(route.into(), json!({"post": operation}));
    }
}

#[test]
fn the_openapi_document_is_current() {
    let settings = SchemaSettings::draft2020_12()
        .with(|own| own.definitions_path = "/components/schemas".into());
    let mut document = Document { generator: settings.into_generator(), paths: Map::new() };
    super::describe_routes(&mut document);
    let whole = json!({
        "openapi": "3.1.0",
        "info": {"title": "Towline", "version": "1", "description": "Served on the daemon's Unix socket. See api.md."},
        "paths": document.paths,
        "components": {"schemas": document.generator.take_definitions(true)},
    });
    let (path, text) =
        (concat!(env!("CARGO_MANIFEST_DIR"), "/docs/openapi.json"), format!("{whole:#}\n"));
    if std::env::var_os("TOW_TEST_UPDATE").is_some() {
        std::fs::write(path, &text).unwrap();
    }
    assert!(std::fs::read_to_string(path).unwrap() == text, "see the top of src/api/openapi.rs");
}
