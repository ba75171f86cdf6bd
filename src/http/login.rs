//! HTTP Basic authentication against the cluster's users.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bucketry_core::access::{self, Identity, Login, Secret};

use super::Source;
use crate::{ErrorKind, Result};

#[derive(Clone)]
pub struct BasicAuth {
    pub source: Arc<Source>,
    /// Whether guests are let in while the members let them in.
    pub open: bool,
}

pub async fn require(State(auth): State<BasicAuth>, request: Request, next: Next) -> Response {
    match auth.admits(basic(request.headers())).await {
        Ok(true) => next.run(request).await,
        Err(error) if error.kind() != ErrorKind::AccessDenied => {
            tracing::debug!(%error, "cannot check an HTTP login");
            super::unavailable("no member of a cluster can check the login; try again")
        }
        _ => {
            let challenge =
                [(header::WWW_AUTHENTICATE, "Basic realm=\"Bucketry\", charset=\"UTF-8\"")];
            let text = "log in as a user of the cluster\n";
            (StatusCode::UNAUTHORIZED, challenge, text).into_response()
        }
    }
}

impl BasicAuth {
    /// The members decide, as they do on the wire. Every role includes reading.
    async fn admits(&self, login: Option<(String, Secret)>) -> Result<bool> {
        if self.open && self.source.welcomes_guests().await? {
            return Ok(true);
        }
        let Some((user, password)) = login else { return Ok(false) };
        let salt = access::random::<20>()?.to_vec();
        let login = Login { user, scramble: password.scramble(&salt).into(), salt: salt.into() };
        Ok(self.source.verify(login).await? != Identity::Guest)
    }
}

fn basic(headers: &HeaderMap) -> Option<(String, Secret)> {
    let (scheme, encoded) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    let decoded = String::from_utf8(BASE64_STANDARD.decode(encoded.trim()).ok()?).ok()?;
    let (user, password) = decoded.split_once(':')?;
    scheme.eq_ignore_ascii_case("basic").then(|| (user.to_owned(), Secret::new(password)))
}
