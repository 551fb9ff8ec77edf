# The first bank of shop_skills.yaml. A 135M model cannot write its own.
format: 1
skills:
- id: search-once
  content: Search once, with the product's name from the request. Then click the result that has that name.
- id: read-the-shopper
  content: On a product's page, click the colour that the shopper likes, never the one they dislike.
- id: finish
  content: As soon as the page offers "buy now", click it.
