//! Decodes each object by itself, so that one that does not fit its type cannot fail a whole list.

use std::borrow::Cow;

use kube::Resource;
use kube::api::ObjectMeta;
use serde::de::Error;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::Object;
use crate::crd::Undecodable;
use crate::model::shorten;

const CAUSE_LIMIT: usize = 300;

/// kube's `DeserializeGuard` would drop the spec, and quote a Secret's data in its error.
#[derive(Clone, Debug)]
pub struct Decoded<K>(pub Result<K, Box<Undecodable>>);

impl<'de, K: Object> Deserialize<'de> for Decoded<K> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let value = Value::deserialize(deserializer)?;
        // Tracking the path is slower, so only a second attempt does.
        let error = match K::deserialize(&value).or_else(|_| serde_path_to_error::deserialize(&value)) {
            Ok(object) => return Ok(Self(Ok(object))),
            Err(error) => error,
        };
        let kind = K::kind(&()).into_owned();
        let cause = if kind == "Secret" { format!("{} is not valid", error.path()) } else { error.to_string() };
        let metadata = ObjectMeta::deserialize(&value["metadata"]).map_err(D::Error::custom)?;
        Ok(Self(Err(Box::new(Undecodable {
            api_version: K::api_version(&()).into_owned(),
            kind,
            // The resource version stays, because the watch resumes from it.
            metadata: ObjectMeta { managed_fields: None, ..metadata },
            spec: value["spec"].clone(),
            status: value["status"].clone(),
            cause: shorten(&cause, CAUSE_LIMIT),
        }))))
    }
}

impl<K: Object> Resource for Decoded<K> {
    type DynamicType = ();
    type Scope = K::Scope;

    fn kind((): &()) -> Cow<'_, str> {
        K::kind(&())
    }

    fn group((): &()) -> Cow<'_, str> {
        K::group(&())
    }

    fn version((): &()) -> Cow<'_, str> {
        K::version(&())
    }

    fn plural((): &()) -> Cow<'_, str> {
        K::plural(&())
    }

    fn meta(&self) -> &ObjectMeta {
        self.0.as_ref().map_or_else(|bad| &bad.metadata, K::meta)
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        self.0.as_mut().map_or_else(|bad| &mut bad.metadata, K::meta_mut)
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::{Secret, Service};
    use serde_json::json;

    use super::*;

    fn cause<K: Object>(object: Value) -> String {
        serde_json::from_value::<Decoded<K>>(object).unwrap().0.unwrap_err().cause
    }

    #[test]
    fn the_cause_names_the_field_and_never_quotes_a_secret() {
        let service = cause::<Service>(json!({"metadata": {}, "spec": {"ports": [{"port": "http"}]}}));
        assert!(service.starts_with("spec.ports[0].port: ") && service.contains("http"), "{service}");
        assert_eq!(cause::<Secret>(json!({"metadata": {}, "data": "hunter2"})), "data is not valid");
    }
}
