"""Prints who a Tailport-Identity token is for: verify.py KEYS_URL AUDIENCE < token"""

import sys

import jwt

url, audience = sys.argv[1:]
keys = jwt.PyJWKClient(url)  # it keeps the keys, so make it once
token = sys.stdin.read().strip()
claims = jwt.decode(token, keys.get_signing_key_from_jwt(token).key, algorithms=["ES256"], audience=audience)
print(claims["sub"])
