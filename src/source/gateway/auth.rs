//! Reads an ExternalAuth filter.

use super::unknown;
use crate::crd::gateway_api::Reference;
use crate::crd::gateway_api::route::{AuthSpec, Extended, HttpAuthSpec};
use crate::model::BackendRef;
use crate::model::checks::{AuthRequest, ExternalAuth};
use crate::source::rewrites;

/// An error closes the rule. So does any unknown field, since the server may need it to decide.
pub fn read(
    Extended { known, unknown: fields }: &Extended<AuthSpec>,
    resolve: impl FnOnce(&Reference) -> Option<BackendRef>,
) -> Result<ExternalAuth, String> {
    let AuthSpec { protocol, backend_ref, http, forward_body } = known;
    if protocol != "HTTP" {
        return Err("tailport has ExternalAuth only over HTTP; set its protocol to HTTP".to_owned());
    } else if forward_body.is_some_and(|body| body.max_size > 0) {
        return Err("tailport sends no body to the server of an ExternalAuth; remove forwardBody".to_owned());
    }
    let all = [fields].into_iter().chain(http.iter().map(|http| &http.unknown));
    if let Some(field) = all.flat_map(unknown::written).next() {
        return Err(unknown::advice(field));
    }
    let HttpAuthSpec { path, allowed_headers, allowed_response_headers } =
        http.as_ref().map(|http| http.known.clone()).unwrap_or_default();
    rewrites::check_path(&path)?;
    allowed_response_headers.iter().try_for_each(|name| rewrites::check_name(name))?;
    Ok(ExternalAuth {
        server: resolve(backend_ref.as_ref().ok_or("the ExternalAuth has no backendRef; add one")?),
        request: AuthRequest::Copy { prefix: path.trim_end_matches('/').to_owned(), headers: allowed_headers },
        response_headers: Some(allowed_response_headers).filter(|names| !names.is_empty()),
    })
}
